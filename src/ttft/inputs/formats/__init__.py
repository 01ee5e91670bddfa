"""One file for each format that holds timed requests. `sources.FORMATS` lists them."""
