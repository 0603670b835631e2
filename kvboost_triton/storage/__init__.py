"""Holds the tiers that outlive the process: the disk, and a server that engines share."""
