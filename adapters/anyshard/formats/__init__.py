"""Any checkpoint as files, with no ranks: our format, readers of other tools' files, the writers, and storage."""
