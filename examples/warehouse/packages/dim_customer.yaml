tasks:
  merge:
    delay_validation: true
    flow:
      staged: {read: {connection: dw, table: stage_customer}}
      tidy: {derive: {name: TRIM(name), country: UPPER(country)}}
      save: {write: {connection: dw, table: dim_customer, mode: upsert, keys: [code]}}
