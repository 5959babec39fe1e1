"""One reader for each format. Most return `Rows`, for `build` to finish. Atari's return a `Dataset`."""
