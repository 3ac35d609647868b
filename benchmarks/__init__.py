"""Measurements of what gpucal costs. Run one with: python -m benchmarks.<name>"""
