tasks:
  merge:
    delay_validation: true
    flow:
      staged: {read: {connection: dw, table: stage_product}}
      tidy: {derive: {category: 'LEN(REPLACENULL(category, "")) == 0 ? "Other" : category'}}
      save: {write: {connection: dw, table: dim_product, mode: upsert, keys: [code]}}
