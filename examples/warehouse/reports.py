from packtrain import Context

BY_MONTH = "SELECT year, month, sum(qty), sum(total) FROM sales_cube GROUP BY 1, 2 ORDER BY 1, 2"


async def summarise(ctx: Context) -> None:
    async with ctx.connection("dw", writes=False) as session:
        for year, month, qty, total in (await session.execute(BY_MONTH)).values:
            ctx.log.info(f"{year}-{month:02}: {qty} items, {total:.2f} in sales")
