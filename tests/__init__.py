"""A regular package, or the `tests` that gpuhunt installs would be imported in its place."""
