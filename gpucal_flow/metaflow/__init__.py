"""The Metaflow adapter: it says who the task is, and sends snapshots to a card and an artifact."""
