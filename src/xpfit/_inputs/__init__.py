"""What users pass, turned into arrays or refused by name."""
