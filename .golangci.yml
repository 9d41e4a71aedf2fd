version: "2"

linters:
  default: standard
  enable:
    - errorlint
    - misspell
    - nilerr
    - unconvert
    - unparam
    - usestdlibvars

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
