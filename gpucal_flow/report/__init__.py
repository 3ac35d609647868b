"""What to show of a profile, and how to draw it as a page, a figure or text."""
