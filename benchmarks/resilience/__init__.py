"""Runs that are killed, starved and spread over hosts, against unbroken ones."""
