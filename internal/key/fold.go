package key

import (
	"strings"
	"unicode"

	"golang.org/x/text/cases"
	"golang.org/x/text/unicode/norm"
)

// longestFolded is in bytes. Normalising can make text many times longer, and no name is this long.
const longestFolded = 4 << 10

// fold gives one spelling to the texts that some backend takes for one name. Stored digests
// are of its results, so they are a stored format.
func fold(text string) string {
	text = trim(text)
	if len(text) > longestFolded || !strings.ContainsFunc(text, func(r rune) bool { return r > unicode.MaxASCII }) {
		return strings.ToLower(text)
	}
	// Upper case first, since a backend that compares in it takes a dotless ı for an i.
	text = cases.Fold().String(strings.ToUpper(norm.NFKC.String(text)))
	// Folding leaves a dot on the i that it makes of İ, where Go's lower case has none.
	return trim(norm.NFKC.String(strings.ReplaceAll(text, "i\u0307", "i")))
}

// foldAccents is fold for a backend that also ignores combining marks and invisible characters.
// They are dropped before folding too, or padding with them could make a name too long to be folded.
func foldAccents(text string) string {
	if text = fold(dropIgnorable(text)); len(text) > longestFolded {
		return text
	}
	return trim(norm.NFC.String(plainLetters.Replace(dropIgnorable(norm.NFD.String(text)))))
}

// plainLetters replaces the letters that MySQL 8 compares as plain letters, though Unicode does not decompose them.
var plainLetters = strings.NewReplacer("ø", "o", "ł", "l", "đ", "d", "ð", "d", "ħ", "h", "æ", "ae", "œ", "oe")

func dropIgnorable(text string) string {
	return strings.Map(func(r rune) rune {
		if (r < ' ' || r > '~') && unicode.In(r, unicode.Mn, unicode.Me, unicode.Cc, unicode.Cf, unicode.Other_Default_Ignorable_Code_Point) {
			return -1
		}
		return r
	}, text)
}

// trim drops all that the trim functions of common languages do.
func trim(text string) string {
	return strings.TrimFunc(text, func(r rune) bool { return r <= ' ' || r == '\ufeff' || unicode.IsSpace(r) })
}
