"""File formats: framing, metadata, checksums and atomic commit."""
