CREATE TABLE IF NOT EXISTS stage_customer (code TEXT, name TEXT, country TEXT);
CREATE TABLE IF NOT EXISTS stage_product (code TEXT, name TEXT, category TEXT);
CREATE TABLE IF NOT EXISTS stage_sale (
    id INTEGER, day DATE, customer TEXT, product TEXT, qty INTEGER, price DECIMAL(10,2)
);

CREATE TABLE IF NOT EXISTS dim_customer (
    customer_key INTEGER PRIMARY KEY, code TEXT UNIQUE, name TEXT, country TEXT
);
CREATE TABLE IF NOT EXISTS dim_product (
    product_key INTEGER PRIMARY KEY, code TEXT UNIQUE, name TEXT, category TEXT
);
CREATE TABLE IF NOT EXISTS dim_date (
    date_key INTEGER PRIMARY KEY, day DATE UNIQUE, year INTEGER, month INTEGER
);

CREATE TABLE IF NOT EXISTS fact_sales (
    id INTEGER PRIMARY KEY,
    date_key INTEGER REFERENCES dim_date,
    customer_key INTEGER REFERENCES dim_customer,
    product_key INTEGER REFERENCES dim_product,
    qty INTEGER,
    total DECIMAL(12,2)
);
CREATE TABLE IF NOT EXISTS sales_cube (
    year INTEGER, month INTEGER, country TEXT, category TEXT, qty INTEGER, total DECIMAL(14,2)
);

DELETE FROM stage_customer;
DELETE FROM stage_product;
DELETE FROM stage_sale;
