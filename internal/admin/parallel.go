package admin

import "golang.org/x/sync/errgroup"

// maxParallelCalls bounds the calls to the store that one request has under way.
const maxParallelCalls = 64

// mapInParallel returns what ask gives for each item, in order, and the first error. It asks for every item, even after an error.
func mapInParallel[Item, Answer any](items []Item, ask func(Item) (Answer, error)) ([]Answer, error) {
	answers := make([]Answer, len(items))
	var asking errgroup.Group
	asking.SetLimit(maxParallelCalls)
	for i, item := range items {
		asking.Go(func() (err error) {
			answers[i], err = ask(item)
			return err
		})
	}
	err := asking.Wait()
	return answers, err
}
