"""Will it fit, and what is the cheapest GPU that it fits on?"""
