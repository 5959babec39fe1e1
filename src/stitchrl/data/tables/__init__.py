"""Tables: their file formats, their cells, and the order of their rows."""
