// Package lease takes a busy key's quota from a shared store in blocks, and spends them in
// memory. A lease only ever admits: the store decides whatever it cannot pay for.
//
// # Rules
//
// A lease lives for a fiftieth of the shortest window, and a second at most. It ends with a
// calendar window's period or a counter's bucket. A key gets one after three requests within a life.
// It holds twice what the key's recent rate would spend, and at most a quarter of what remains.
// None is taken for a life under two round trips, nor near the limit. A short burst can cost two more
// calls than it saves, and a lease takes about 850 bytes.
//
// A renewal is one operation, which gives back the rest of the old block and charges the new
// one, or does neither. So the node goes on spending while it waits. The rest is also given back
// when the key goes quiet, when the config ends, and before this node refuses a request of the key.
//
// # Why the limit holds
//
// A node admits only what the store has charged already. The log dates a lease at its end, so the
// lease counts until a whole window after the last moment at which it can be spent. Take any span of
// one window, and the last lease or request in it that the store granted. At that moment the store still
// counted every other one that could be spent in the span, and granted no more than there was room for.
//
// A node times a lease from when it asked. A late answer thus shortens it, and clocks need not agree.
//
// # What bends
//
//   - The remaining quota can be off by what other nodes took or hold within one life.
//   - A node may refuse, with a wait of up to a window, while others hold quota that they give back a second later.
//   - After a reset, other nodes spend what they hold, and that is not counted.
//   - Requests in the last round trip of a calendar period can count toward the next.
//   - A node that dies forfeits what it held, until that expires.
//   - In an outage a lease is spent to its end, and the rest goes back through the journal.
//     A request that waits for a lease can wait for more than one timeout.
package lease
