"""Reading the doctor's records. Nothing here needs the server."""
