"""Translation of parsed T-SQL statements into the SQL of a target database."""
