"""The public functions and the Profile they return. The only place where the packages meet."""
