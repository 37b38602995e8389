"""The one reader of tables, for bandits, data sets and estimates. Inside, a column is an Arrow array."""
