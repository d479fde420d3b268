"""Plates and scans, as the text of a model states them. Nothing here sees data.

terms + the variables that are observed -> graph of templates -> its axes -> each term placed on them -> `Schedule`
"""
