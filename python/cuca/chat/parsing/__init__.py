"""Reads a reply as it is generated, and recovers a call wherever its meaning is plain."""
