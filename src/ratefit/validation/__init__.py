"""Checks that refuse a misspecified model before it is fitted."""
