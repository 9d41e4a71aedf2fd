package store

// MetadataOp reads or writes named texts beside a key, in one atomic step. The texts mean
// nothing to the store, and an empty one is the same as none. It never changes once in use.
type MetadataOp struct {
	// Names are those to read, or to write if there are Writes. Stored keys carry them.
	Names []string

	// Timed asks for the result's Clock as well.
	Timed bool

	// Writes has one element for each name, or none.
	Writes []Write

	// Guarded writes are made only if the first name still has the Expected text.
	Guarded  bool
	Expected string
}

// Write is a name's new text, which the store keeps for at least Life milliseconds.
type Write struct {
	Text string
	Life int64
}

// MetadataZone returns the part of a text's stored key that replaces the zone and the algorithm.
// No algorithm has such a name, and a right to the zone's keys still covers it.
func MetadataZone(zone, name string) string { return zone + ":." + name }
