package main

import (
	"fmt"
	"html"
	"slices"
)

// charted names the few cases that a reader can compare at a glance.
var charted = []string{
	"mholt/caddy-ratelimit", "Memory, headers off, log", "Only the five headers", "Memory, log",
	"Textbook Redis", "Redis, log", "PostgreSQL, log", "Redis, with lease, log",
	"Flood, mholt/caddy-ratelimit", "Flood, memory, log", "Flood, Redis, log", "Traefik's Redis limiter",
}

// chart draws each limiter's throughput as a share of its bare server's.
func chart(cases []*proxyCase) []byte {
	var bars []bar
	for _, c := range cases {
		if slices.Contains(charted, c.name) {
			bars = append(bars, bar{c.name, c.perSecond.over(c.base.perSecond), c.ours})
		}
	}
	return barChart("Throughput as a share of the same server with no limiter",
		fmt.Sprintf("Blue is sliding_ratelimit. Bars are medians of %d rounds, and lines span the quartiles.", *rounds), bars)
}

type bar struct {
	name   string
	shares series
	ours   bool
}

func barChart(title, subtitle string, cases []bar) []byte {
	const left, unit, top, rowHeight, width = 250.0, 400.0, 64, 22, 780
	bottom := top + rowHeight*len(cases)

	svg := fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13" fill="#1f2328">
<rect width="100%%" height="100%%" fill="white"/>
<text x="16" y="24" font-size="15" font-weight="bold">%s</text>
<text x="16" y="44" fill="#59636e">%s</text>
`, width, bottom+32, title, subtitle)
	for share := 0.0; share <= 1; share += 0.25 {
		svg = fmt.Appendf(svg, `<path d="M%.0f %dV%d" stroke="#d1d9e0"/><text x="%[1]f" y="%[4]d" text-anchor="middle" fill="#59636e">%g</text>`+"\n",
			left+unit*share, top-6, bottom, bottom+18, share)
	}
	for i, c := range cases {
		shares, y, colour := c.shares, top+i*rowHeight, "#a8b1ba"
		if c.ours {
			colour = "#4a90d9"
		}
		low, high := left+unit*shares.quantile(0.25), left+unit*shares.quantile(0.75)
		svg = fmt.Appendf(svg, `<text x="%.0f" y="%d" text-anchor="end">%s</text>`, left-8, y+12, html.EscapeString(c.name))
		svg = fmt.Appendf(svg, `<rect x="%.0f" y="%d" width="%.0f" height="16" fill="%s"/>`, left, y, unit*shares.median(), colour)
		svg = fmt.Appendf(svg, `<path d="M%.0f %dH%.0f" stroke="#1f2328"/><text x="%.0f" y="%d">%.2f</text>`+"\n", low, y+8, high, high+6, y+12, shares.median())
	}
	return append(svg, "</svg>\n"...)
}
