"""Training a draft head on an artifact's own answers, and adding it to the artifact."""
