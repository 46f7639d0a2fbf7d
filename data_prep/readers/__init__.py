"""One module an input format. Each yields documents and keeps little in memory."""
