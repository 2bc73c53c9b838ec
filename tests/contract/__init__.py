"""The one suite that every implementation runs, through the public API."""
