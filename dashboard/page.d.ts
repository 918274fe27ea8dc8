// The page's types come from the server's own description of its API, which scripts/check-page writes.
type Schemas = import("./build/api").components["schemas"];

type Holder = Schemas["Holder"];
type Model = Schemas["Model"];
type Overview = Schemas["Overview"];
type PageMap = Schemas["PageMap"];
type Scene = Schemas["Scene"];
type Series = Schemas["Series"];
type Summary = Schemas["Summary"];
type View = Schemas["View"];

/** A start and an end, in seconds since the job's start. */
type Times = [number, number];
