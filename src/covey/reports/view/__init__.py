"""The web view of a run, which is both the HTML report and the run's page on a server.

Python works out what there is to show, as named parts of JSON. The scripts in static/ filter and draw those.
"""
