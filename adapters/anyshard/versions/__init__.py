"""All that differs between torch releases: moved imports, private names and CPU support."""
