"""One reader for each format. A reader returns `Rows`; `build` does the rest."""
