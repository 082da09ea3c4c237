parameters:
  rejects: {type: string, required: true}

tasks:
  merge:
    delay_validation: true
    flow:
      staged: {read: {connection: dw, table: stage_sale}}
      customer:
        lookup:
          connection: dw
          table: dim_customer
          keys: {customer: code}
          columns: [customer_key]
          on_miss: redirect
      product:
        lookup: {connection: dw, table: dim_product, keys: {product: code}, columns: [product_key]}
      date:
        lookup: {connection: dw, table: dim_date, keys: {day: day}, columns: [date_key]}
      priced:
        derive: {total: qty * price}
      save:
        write:
          connection: dw
          table: fact_sales
          columns: [id, date_key, customer_key, product_key, qty, total]
          mode: upsert
          keys: [id]
      unknown:
        input: customer.misses
        write: {file: {expr: "@rejects"}}
