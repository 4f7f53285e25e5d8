"""`accelbench bisect`: from a good commit and a bad one to the commits between them that did it."""
