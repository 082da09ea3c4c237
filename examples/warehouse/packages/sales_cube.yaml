tasks:
  rebuild:
    sql:
      connection: dw
      query: |
        DELETE FROM sales_cube;
        INSERT INTO sales_cube
        SELECT year, month, country, category, sum(qty), round(sum(total), 2)
        FROM fact_sales
        JOIN dim_date USING (date_key)
        JOIN dim_customer USING (customer_key)
        JOIN dim_product USING (product_key)
        GROUP BY year, month, country, category;
