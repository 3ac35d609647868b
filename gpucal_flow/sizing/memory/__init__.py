"""How much GPU memory a job needs: by formula, by tracing, and from a short run."""
