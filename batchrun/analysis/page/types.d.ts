/** What index.py, jobs.py and parts.py write. A row is a position in the first block of lists. */
interface Index {
  id: string[];
  job: number[]; // the same for a job's samples and variants, and in every run
  group: number[];
  outcome: number[];
  cause: number[]; // -1 for none
  verdict: number[]; // 1 passed, 0 did not, -1 none
  rules: number[]; // a position in `patterns`
  cost_usd: (number | null)[];
  tokens: (number | null)[];
  duration_s: (number | null)[];
  ended: (number | null)[]; // seconds from the start of its run

  jobs: number;
  flaky: number[]; // jobs
  reused: number[]; // rows
  links: [parent: number, child: number][]; // rows of a pipeline
  warnings: { text: string; rows: number[] }[];
  patches: [row: number, files: number, added: number, removed: number][];
  groups: { run: number; variant: string | null }[];
  runs: { name: string; id: string; path: string; state: string; without_row: number }[];
  causes: { reason: string; text: string }[];
  patterns: [name: string, passed: boolean | null, unread: boolean, rating: number | null][][];
  labels: { name: string; pairs: [expected: string, got: string][]; codes: number[] }[]; // -1 for none
  suggested: string | null;
  facets: { name: string; values: Value[]; codes: number[] }[];
  early: Record<number, string>; // the first rows that need attention
  starts: number[]; // the first row of each chunk, and then the number of rows
  fields: string[];
  has_more_fields: boolean;
  side: string | null; // how the addresses of side files begin
}

type Value = string | number | boolean | null | undefined;
type Fields = Record<string, Value>;
type Passage = [style: string, title: string, text: string];
type Kept = { name: string; text?: string; note?: string; type?: string; part?: string };
type Story = { passages: Passage[]; files: Kept[] };
type Child = Node | string | number | false | null | undefined | Child[];
type Changes = Record<string, Value>;
type Mark = { id: string; review_key: string; passed?: boolean; note?: string; data?: Record<string, string> };
type Figures = ReturnType<typeof figuresOf>;
type Side = ReturnType<typeof sidesOf>[number];
