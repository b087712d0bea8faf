"""Parse rows into records. `registry` lists the schemas, and `detection` selects one for a file."""
