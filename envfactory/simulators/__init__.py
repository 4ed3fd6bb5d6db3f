"""One package per simulator, imported on first use, and the code that several of them share."""
