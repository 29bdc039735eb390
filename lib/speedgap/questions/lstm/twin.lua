-- The LSTM cell in Lua Torch's nngraph. lua_twin.py drives it, with one request a line on standard input.

require 'nngraph'
local ffi = require 'ffi'
torch.setdefaulttensortype('torch.FloatTensor')

-- Reshape and SplitTable give views of the gates. Four Narrows would each fill a whole gradient with zeros.
local function newCell(linear, hidden)
   local x, h, c = nn.Identity()(), nn.Identity()(), nn.Identity()()
   local gates = linear(nn.JoinTable(2)({x, h}))
   local i, f, g, o = nn.SplitTable(2)(nn.Reshape(4, hidden, true)(gates)):split(4)
   local kept = nn.CMulTable()({nn.Sigmoid()(f), c})
   local written = nn.CMulTable()({nn.Sigmoid()(i), nn.Tanh()(g)})
   local nextC = nn.CAddTable()({kept, written})
   local nextH = nn.CMulTable()({nn.Sigmoid()(o), nn.Tanh()(nextC)})
   return nn.gModule({x, h, c}, {nextH, nextC})
end

local requests, files, own, cells, states = {}, {}, {}, {}, {}

-- The work is done on a copy, since writing to a mapped file costs page faults.
function requests.load(name, ...)
   local shape = {}
   for axis, size in ipairs({...}) do shape[axis] = tonumber(size) end
   local storage = torch.FloatStorage(paths.concat(os.getenv('SPEEDGAP_TENSORS'), name), true)
   files[name] = torch.FloatTensor(storage, 1, torch.LongStorage(shape))
   own[name] = files[name]:clone()
end

function requests.save(name)
   files[name]:copy(own[name])
end

-- A module keeps its activations, so each time step needs its own. They share the weights and their gradients.
function requests.build()
   for t = 1, own.x:size(1) do
      local linear = nn.Linear(1, 1)
      linear.weight, linear.gradWeight = own.weight, own.total_weight
      linear.bias, linear.gradBias = own.bias, own.total_bias
      cells[t] = newCell(linear, own.h:size(2))
   end
   states[0] = {own.h, own.c}
end

local function iteration()
   for t, cell in ipairs(cells) do
      states[t] = cell:forward({own.x[t], unpack(states[t - 1])})
   end
   local gradState = {own.grad_h, own.grad_c}
   for t = #cells, 1, -1 do
      local grads = cells[t]:backward({own.x[t], unpack(states[t - 1])}, gradState)
      own.total_x[t]:add(grads[1])
      gradState = {grads[2], grads[3]}
   end
   own.total_h:add(gradState[1])
   own.total_c:add(gradState[2])
   own.new_h, own.new_c = unpack(states[#cells])
end

function requests.run(iterations)
   for _ = 1, tonumber(iterations) do iteration() end
end

function requests.zero(name)
   own[name]:zero()
end

function requests.threads(count)
   torch.setnumthreads(tonumber(count))
end

function requests.version()
   return '7 on ' .. (jit and jit.version or _VERSION)
end

function requests.blas()
   ffi.cdef 'char *openblas_get_config(); char *openblas_get_corename(); int MKL_Get_Max_Threads();'
   local linked = ffi.load(package.searchpath('libtorch', package.cpath))
   local function has(symbol) return pcall(function() return linked[symbol] end) end
   if has('openblas_get_corename') then
      local release = ffi.string(linked.openblas_get_config()):match('OpenBLAS( %S+)') or ''
      return 'openblas' .. release .. ' ' .. ffi.string(linked.openblas_get_corename())
   end
   return has('MKL_Get_Max_Threads') and 'mkl' or 'unknown'
end

for line in io.lines() do
   local words = {}
   for word in line:gmatch('%S+') do table.insert(words, word) end
   io.write('done ', requests[words[1]](unpack(words, 2)) or '', '\n')
   io.flush()
end
