package body

import (
	"bytes"
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

func TestOnlyAnotherClientsStalledUploadIsCutOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var uploads Uploads
		slow, other := store.Key{1}, store.Key{2}
		upload := func(bytesEach5s int, isRead bool) *Upload {
			body, client := io.Pipe()
			r := post(body, asJSON, "")
			u := uploads.Watch(Slots{}, slow, r, func() { _ = body.CloseWithError(errors.New("interrupted")) })
			t.Cleanup(func() { _ = body.Close() })
			go func() {
				for err := error(nil); err == nil; {
					select {
					case <-t.Context().Done():
						return
					case <-time.After(5 * time.Second):
						_, err = client.Write(make([]byte, bytesEach5s))
					}
				}
			}()
			if isRead {
				go func() { _, _ = io.Copy(io.Discard, r.Body); u.Release() }()
			}
			return u
		}
		steady, unread, answered, stalled := upload(stallBytes, true), upload(1, false), upload(1, true), upload(1, true)
		answered.End()
		time.Sleep(stallTime - time.Millisecond)
		if uploads.CutOff(Slots{}, other) {
			t.Error("one was cut off too soon")
		}
		time.Sleep(time.Minute)
		if uploads.CutOff(Slots{}, slow) || uploads.CutOff(Slots{Zone: "another"}, other) {
			t.Error("one was cut off for its own client, or for other slots")
		}
		if !uploads.CutOff(Slots{}, other) || uploads.CutOff(Slots{}, other) || !stalled.WasCutOff() || steady.WasCutOff() || unread.WasCutOff() || answered.WasCutOff() {
			t.Error("the wrong ones were cut off")
		}
	})
}

func TestTheClientWithMostOfTheBudgetGivesWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const most, uploads = 8 << 20, 8
		held.Add(budget - uploads<<20)
		defer held.Add(uploads<<20 - budget)
		fill := func(client byte, body io.Reader, interrupt func()) Problem {
			r := post(body, asJSON, "")
			b := Take(r)
			defer b.Release()
			b.Client = store.Key{client}
			return b.Fill(r, most, interrupt)
		}
		problems := make(chan Problem, uploads)
		for range uploads {
			stalled, _ := io.Pipe()
			go func() {
				problems <- fill(1, io.MultiReader(bytes.NewReader(make([]byte, 500<<10)), stalled), func() { _ = stalled.Close() })
			}()
			synctest.Wait()
		}
		prompt := make([]byte, 20_000)
		if own, other := fill(1, bytes.NewReader(prompt), func() {}), fill(2, bytes.NewReader(prompt), func() {}); own != NoRoom || other != 0 {
			t.Errorf("its own next body gives %d, and another client's %d", own, other)
		}
		got := map[Problem]int{}
		for range uploads {
			got[<-problems]++
		}
		if got[NoRoom] != 1 || got[TooSlow] != uploads-1 {
			t.Errorf("the uploads ended with %v", got)
		}
	})
}

func TestBodiesThatHaveArrivedLeaveRoomForAnotherClient(t *testing.T) {
	hog, other := make([]share, budget>>20), share{Client: store.Key{2}}
	for i := range hog {
		hog[i].Client = store.Key{1}
		hog[i].reserve(1<<20, budget)
		defer hog[i].release()
	}
	if !other.reserve(1<<20, budget) {
		t.Error("there is none")
	}
	other.release()
}
