"""The templates of the commands' pages and charts, which `rendering` fills in."""
