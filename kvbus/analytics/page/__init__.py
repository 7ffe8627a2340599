"""The report as a web page. The router serves it at /ui, and `kvbus report --html` writes it as one file."""
