"""The SQL that each target database needs in order to behave like SQL Server."""
