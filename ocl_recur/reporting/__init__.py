"""Presentation of results: terminal tables, and an offline HTML report of one run or a comparison of several."""
