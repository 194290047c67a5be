"""What the rows are reduced to: sufficient statistics, summaries that merge, and products."""
