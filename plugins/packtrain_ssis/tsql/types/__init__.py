"""The SQL Server type system: types, precedence, conversions and date formats."""
