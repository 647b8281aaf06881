"""Stand-ins for the sharding code of other libraries and code bases. Importing one patches nothing."""
