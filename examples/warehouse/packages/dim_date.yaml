tasks:
  merge:
    delay_validation: true
    flow:
      days: {read: {connection: dw, query: SELECT DISTINCT day FROM stage_sale}}
      parts:
        derive:
          date_key: YEAR(day) * 10000 + MONTH(day) * 100 + DAY(day)
          year: YEAR(day)
          month: MONTH(day)
      save: {write: {connection: dw, table: dim_date, mode: upsert, keys: [date_key]}}
