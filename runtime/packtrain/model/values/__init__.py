"""Values in their stored forms: JSON, increments, secrets and fingerprints."""
