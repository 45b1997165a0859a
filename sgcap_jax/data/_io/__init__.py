"""Reads and checks the parts of users' files that all the formats share."""
