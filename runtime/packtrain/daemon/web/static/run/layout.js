// A layered graph layout: boxes are placed in rows, and every edge points down and avoids boxes.
//
// A row consists of cells. A cell holds a box, or is a lane through which long edges pass.

const CELL_GAP = 20;
const LANE_WIDTH = 4;
const SWEEP_COUNT = 4;
const MAX_EXTRA_ROW_GAP = 50;

/**
 * Sets `x` and `y` on each of `boxes` (`width`, `height`), and `points` on each of `edges` (`from`,
 * `to`). Rows are at least `rowGap` apart, and boxes without an edge wrap at `maxWidth`.
 * Returns the total `width` and `height`.
 */
export function computeLayout(boxes, edges, { rowGap, maxWidth }) {
  const endpoints = new Set(edges.flatMap(({ from, to }) => [from, to]));
  const connectedBoxes = boxes.filter((box) => endpoints.has(box));
  const isolatedBoxes = boxes.filter((box) => !endpoints.has(box));
  const cellsByBox = new Map(connectedBoxes.map((box) => [box, createCell(box.width, box)]));
  const connectedRows = assignRows(connectedBoxes, edges, cellsByBox);
  const routes = edges.map((edge) => routeEdge(edge, cellsByBox, connectedRows));
  for (let sweep = 0; sweep < SWEEP_COUNT; sweep++) {
    for (const row of connectedRows) alignRow(row, "above");
    for (const row of connectedRows.toReversed()) alignRow(row, "below");
  }
  for (const row of connectedRows) alignRow(row, "above");

  const connectedCells = connectedRows.flat();
  let centre = 0;
  if (connectedCells.length) centre = (getMinX(connectedCells) + getMaxX(connectedCells)) / 2;
  const isolatedRows = wrapBoxes(isolatedBoxes, centre, maxWidth);

  const cells = [...connectedCells, ...isolatedRows.flat()];
  const minX = getMinX(cells);
  for (const cell of cells) cell.centre -= minX;
  let top = 0;
  let height = 0;
  for (const row of connectedRows) {
    height = positionRow(row, top);
    top = height + computeRowGap(row, rowGap);
  }
  for (const row of isolatedRows) {
    height = positionRow(row, top);
    top = height + CELL_GAP;
  }
  edges.forEach((edge, index) => {
    edge.points = computeEdgePoints(edge, routes[index]);
  });
  return { width: getMaxX(cells), height };
}

/** `above` and `below` are the cells in the adjacent rows to which an edge connects this one. */
function createCell(width, box) {
  return { width, box, rowIndex: 0, centre: 0, above: new Set(), below: new Set() };
}

function getMinX(cells) {
  return cells.reduce((minX, cell) => Math.min(minX, cell.centre - cell.width / 2), Infinity);
}

function getMaxX(cells) {
  return cells.reduce((maxX, cell) => Math.max(maxX, cell.centre + cell.width / 2), -Infinity);
}

/** Puts each box below all its predecessors, and a source directly above its first successor. */
function assignRows(boxes, edges, cellsByBox) {
  const incomingEdges = Map.groupBy(edges, (edge) => edge.to);
  const outgoingEdges = Map.groupBy(edges, (edge) => edge.from);
  const inDegrees = new Map(boxes.map((box) => [box, incomingEdges.get(box)?.length ?? 0]));
  const sources = boxes.filter((box) => inDegrees.get(box) === 0);
  const queue = [...sources];
  for (const box of queue) {
    for (const { to: successor } of outgoingEdges.get(box) ?? []) {
      const successorCell = cellsByBox.get(successor);
      successorCell.rowIndex = Math.max(successorCell.rowIndex, cellsByBox.get(box).rowIndex + 1);
      inDegrees.set(successor, inDegrees.get(successor) - 1);
      if (inDegrees.get(successor) === 0) queue.push(successor);
    }
  }
  for (const source of sources) {
    const successorRows = outgoingEdges.get(source).map(({ to }) => cellsByBox.get(to).rowIndex);
    cellsByBox.get(source).rowIndex = Math.min(...successorRows) - 1;
  }
  const rows = [];
  for (const cell of cellsByBox.values()) {
    rows[cell.rowIndex] ??= [];
    rows[cell.rowIndex].push(cell);
  }
  return rows;
}

/** Returns the cells that an edge passes. Long edges of a box share lanes, added to `rows`. */
function routeEdge({ from, to }, cellsByBox, rows) {
  const firstCell = cellsByBox.get(from);
  const lastCell = cellsByBox.get(to);
  const route = [firstCell];
  for (let rowIndex = firstCell.rowIndex + 1; rowIndex < lastCell.rowIndex; rowIndex++) {
    const upperCell = route.at(-1);
    if (!upperCell.lane) {
      upperCell.lane = createCell(LANE_WIDTH);
      rows[rowIndex].push(upperCell.lane);
    }
    route.push(upperCell.lane);
  }
  route.push(lastCell);
  for (let index = 1; index < route.length; index++) {
    route[index].above.add(route[index - 1]);
    route[index - 1].below.add(route[index]);
  }
  return route;
}

/** Moves each cell of `row` as close as possible to the barycentre of its neighbours on `side`. */
function alignRow(row, side) {
  for (const cell of row) {
    const neighbours = [...cell[side]];
    const centreSum = neighbours.reduce((sum, neighbour) => sum + neighbour.centre, 0);
    cell.targetCentre = neighbours.length ? centreSum / neighbours.length : cell.centre;
  }
  row.sort((left, right) => left.targetCentre - right.targetCentre);
  // Cells that would overlap are merged into a group, which moves by the mean of their shifts.
  const groups = [];
  let offset = 0;
  for (const cell of row) {
    cell.offset = offset + cell.width / 2;
    offset += cell.width + CELL_GAP;
    let group = { cells: [cell], shift: cell.targetCentre - cell.offset };
    while (groups.at(-1)?.shift > group.shift) group = mergeGroups(groups.pop(), group);
    groups.push(group);
  }
  for (const { cells, shift } of groups) {
    for (const cell of cells) cell.centre = cell.offset + shift;
  }
}

function mergeGroups(left, right) {
  const cells = [...left.cells, ...right.cells];
  const shiftSum = left.shift * left.cells.length + right.shift * right.cells.length;
  return { cells, shift: shiftSum / cells.length };
}

/** Returns rows of `boxes` that are centred on `centre` and at most `maxWidth` wide. */
function wrapBoxes(boxes, centre, maxWidth) {
  const rows = [];
  let rowWidth = Infinity;
  for (const box of boxes) {
    rowWidth += CELL_GAP + box.width;
    if (rowWidth > maxWidth) {
      rows.push([]);
      rowWidth = box.width;
    }
    rows.at(-1).push({ ...createCell(box.width, box), centre });
  }
  for (const row of rows) alignRow(row, "above");
  return rows;
}

/** Positions the cells and boxes of `row`, which starts at `top`. Returns its bottom. */
function positionRow(row, top) {
  const bottom = top + Math.max(...row.map((cell) => cell.box?.height ?? 0));
  for (const cell of row) {
    cell.top = top;
    cell.bottom = bottom;
    if (cell.box) {
      cell.box.x = cell.centre - cell.width / 2;
      cell.box.y = top;
    }
  }
  return bottom;
}

/** Returns the gap below `row`. An edge that runs far sideways needs height to remain distinct. */
function computeRowGap(row, minGap) {
  const distances = row.flatMap((cell) =>
    [...cell.below].map((lowerCell) => Math.abs(lowerCell.centre - cell.centre)),
  );
  return minGap + Math.min(Math.max(0, ...distances) / 16, MAX_EXTRA_ROW_GAP);
}

function computeEdgePoints({ from }, route) {
  const points = route.flatMap(({ centre, top, bottom }) => [
    [centre, top],
    [centre, bottom],
  ]);
  points[0][1] = from.y + from.height;
  return points.slice(0, -1);
}
